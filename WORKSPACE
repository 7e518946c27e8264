# Not "rwrl_data": Bazel puts a folder of this name on Python's path, ahead of the package.
workspace(name = "rwrl_data_repo")
