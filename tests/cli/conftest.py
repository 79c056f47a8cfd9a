pytest_plugins = ["programs"]
