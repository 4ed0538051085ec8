"""The client, the `aici` command and the API that controllers import."""
