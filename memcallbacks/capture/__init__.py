"""Everything that reads the live process. Private torch calls stay in here."""
