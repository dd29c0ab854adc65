# The stand-in driver cannot be unloaded, and the other tests expect no GPU. So the suite is left
# out of this process, and test_cuda_suite.py runs it in another.
collect_ignore = ["suite"]
