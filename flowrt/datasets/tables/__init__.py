"""Tables as people have them: read from files or DataFrames, put through a function, and written.

pyarrow is an extra, so only the modules for formats that need it import it at the top.
"""
