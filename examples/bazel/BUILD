load("@rwrl_data_repo//:defs.bzl", "rwrl_dataset")

rwrl_dataset(
    name = "walker",
    combined_challenge = "easy",
    domain = "walker",
    episodes = 1,
    task = "walk",
    time_limit = 1,
)

py_library(
    name = "policy",
    srcs = ["policy.py"],
)

rwrl_dataset(
    name = "cartpole",
    domain = "cartpole",
    episodes = 4,
    num_shards = 2,
    policy = "policy:push_back",
    settings = {"safety_spec": {"enable": True}},
    task = "swingup",
    time_limit = 0.5,
    deps = [":policy"],
)

py_test(
    name = "read_test",
    size = "small",
    srcs = ["read_test.py"],
    args = ["$(rootpath :cartpole)"],
    data = [":cartpole"],
    deps = [
        ":policy",
        "@rwrl_data_repo//:rwrl_data",
    ],
)
