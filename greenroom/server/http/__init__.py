"""What all HTTP routes share.

`listener` opens the socket and checks the host name, and `uvicorn_protocol` reads from it. A route
takes its body through `requests`, parses it with `json_text`, and answers with one of the
`responses`. Meanwhile `disconnect` cancels its work if the client leaves.
"""
