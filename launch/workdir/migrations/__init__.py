"""What workdirs of earlier formats need, so that the rest of the code is free to change."""
