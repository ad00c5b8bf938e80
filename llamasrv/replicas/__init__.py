"""Several servers behind one port, on Ray Serve. Only `app` needs Ray."""
