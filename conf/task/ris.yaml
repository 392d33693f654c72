_target_: evaluate.tasks.ris.Ris
pick: crops # or marks, for a student that can read numbers on an image
regions: null # a COCO file, whose masks are then an oracle; by default DETR and SAM propose them
max_regions: 12
proposer:
  detector: facebook/detr-resnet-50
  refiner: facebook/sam-vit-base
  threshold: 0.3
  device: auto
segmenter: {} # your own: task.segmenter._target_=module.Class
masks_on: upright # or stored, where masks were drawn before a photo's EXIF turn
