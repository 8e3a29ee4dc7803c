"""Files on disk, whatever they hold: safe replacement, and safetensors with a checksum."""
