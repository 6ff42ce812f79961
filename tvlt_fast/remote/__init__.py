"""Object storage, through fsspec: `store` makes the requests, and `blocks` reads media by ranges."""
