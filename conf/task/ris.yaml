_target_: evaluate.tasks.ris.Ris
pick: crops # or marks, for a student that can read numbers on an image
regions: null # a COCO file, whose masks are then an oracle; by default DETR and SAM propose them
max_regions: 12 # the most regions that the student chooses among
proposer:
  detector: facebook/detr-resnet-50 # the model that finds boxes
  refiner: facebook/sam-vit-base # the model that turns boxes into masks
  threshold: 0.3 # the least confidence of a box
  device: auto # where both run: auto, cpu or cuda
segmenter: {} # your own: task.segmenter._target_=module.Class
masks_on: upright # or stored, where masks were drawn before a photo's EXIF turn
