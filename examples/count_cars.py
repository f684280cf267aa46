"""Count what crosses the middle of a video, up or down: python count_cars.py CFG WEIGHTS VIDEO"""

import sys

import darknet_py as dn

cfg, weights, video = sys.argv[1:]
detector = dn.Detector(cfg, weights, agnostic_nms=True)  # from above, a car is often taken for a cell phone
started_below, crossed = {}, set()
for found in detector.stream(video, track=True):
    middle = found.image.shape[0] / 2
    for track_id, (_, top, _, bottom) in zip(found.track_id, found.xyxy, strict=True):
        is_below = (top + bottom) / 2 > middle
        if track_id >= 0 and is_below != started_below.setdefault(track_id, is_below):
            crossed.add(track_id)
print(len(crossed))
