"""What was written for Triton, run here.

`repository` loads a model repository, and `python_backend` runs its model.py files, each instance
in a `stub` process. `errors` has Triton's codes and words, and `check` explains a config.pbtxt. The
parser is `greenroom_actors.config.pbtxt`, and Triton's protocol is `greenroom.server.kserve`.
"""
