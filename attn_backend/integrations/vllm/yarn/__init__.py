"""YaRN for one request. A server that lists no factors loads only `requests`, to refuse them."""
