#!lua flags=no-writes
-- Does nothing. Calling it shows whether the server takes a request of some size.
--
-- Takes any arguments and blobs.
-- Gives nothing.

return {}
