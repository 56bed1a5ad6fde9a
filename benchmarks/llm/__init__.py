"""The Llama model, and the code that the benchmarks which train it share."""
