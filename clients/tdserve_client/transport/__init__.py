"""Getting bytes to the server and back: connections, retries, and numbering so that nothing is learned twice."""
