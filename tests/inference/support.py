HERE = {"workers": 0, "device": "cpu"}
WINDOW = 65_535 / 44_100  # seconds, in the tiny recipes
EVENT = 12, 15  # when the recording's red clips play
