"""Reading video files, cameras and streams, and writing video, a frame at a time.

PyAV, which is FFmpeg, does the work. It takes a tenth of a second to import, so only `playback` is imported up front.
It must also come after OpenCV, which the package `media` sees to: the other way round, `cv2.imshow` hangs on Linux.
"""
