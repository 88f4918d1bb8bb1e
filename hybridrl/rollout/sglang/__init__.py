"""Generation by SGLang's HTTP server."""
