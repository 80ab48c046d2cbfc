"""What `gpu-fabric status` and `gpu-fabric explain` show. Only `reading` talks to the API server, and it only reads."""
