"""The collector of an instance on a GPU.

`collector` owns the instance's streams and memory pools. For each batch, `inputs` puts the inputs
where the model wants them, and `outputs` copies each request's rows to where its caller is.
"""
