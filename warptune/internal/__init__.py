"""The runtime's interface to warptune's other packages. It is not public: names may change.

The compiler, the workers and the service import from here, and never from a private module.
"""
