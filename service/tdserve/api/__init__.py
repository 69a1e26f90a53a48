"""The server's edge: HTTP and WebSocket, decoding, errors, access, metrics and the dashboard's files."""
