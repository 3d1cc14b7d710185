"""These modules do what each command does, apart from reading its flags and printing."""
