"""`perdure doctor`: checking that resumes are exact on this device, this file system and this engine."""
