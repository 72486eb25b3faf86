"""How the backends reach a server: one dialer, under HTTP/1.1 and HTTP/2.

Nothing here obeys a proxy variable, and nothing goes through a library that a tracer patches.
"""
