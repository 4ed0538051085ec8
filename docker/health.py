"""The images' health check: succeeds if the server in this container answers /health."""

import http.client
import os
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["HEALTH_PORT"]), timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
