"""The local store: a real server in `.paceq/`, which starts itself when no URL is given."""
