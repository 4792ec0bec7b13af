"""An OpenCL server for the Bonsai models.

Imports point down this list, never up: cli, server, engine, schedule, cache, device, text, weights.
"""
