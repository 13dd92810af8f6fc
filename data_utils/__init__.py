"""Read text into token stores, with utilities that both command lines share. Imports no torch."""
