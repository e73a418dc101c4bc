"""`paceq.testing.inline()`: a block redirects every broker to an engine, which has a runner run what it is sent."""
