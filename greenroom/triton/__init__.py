"""What was written for Triton, run here.

`repository` loads a model repository, `python_backend` runs its model.py files, and `check`
explains a config.pbtxt. The parser is `greenroom_actors.config.pbtxt`, and Triton's protocol is
`greenroom.server.kserve`.
"""
