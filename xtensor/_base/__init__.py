"""What every layer may use: the version, source lines and the atomic writer."""
