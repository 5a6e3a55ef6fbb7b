"""The traced ops, by family. Each is declared with its traits, by its expansion into StableHLO's ops."""
