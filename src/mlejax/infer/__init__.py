"""From a maximum to statements about uncertainty."""
