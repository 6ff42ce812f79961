"""Files in, frames and waveforms out."""
