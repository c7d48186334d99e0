"""What fits jaxdecode to other libraries, on its public API alone."""
