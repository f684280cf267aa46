"""The command `convert`. Start with convert.py for the flow, and writers.py for the formats."""
