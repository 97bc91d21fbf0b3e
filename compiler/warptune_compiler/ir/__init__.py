"""The intermediate representation: frozen nodes, a builder and a printer."""
