#!lua flags=no-writes
-- Does nothing. It shows whether the server takes a request of some size.
--
-- Takes: any arguments and blobs.

return {}
