from hypothesis import settings

# The same examples on every run, and no deadline: a kernel may be compiled inside an example.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
