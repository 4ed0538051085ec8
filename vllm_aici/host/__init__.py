"""In the engine's process: what joins runs, their sandboxes and a back end."""
