"""A private item recommender: `app` runs on devices, `training` at the business."""
