"""How the backends reach a server: HTTP/1.1 and HTTP/2, both on the sockets of `socket.py`.

Proxy environment variables are ignored, and no library is used that a tracing tool would patch.
"""
