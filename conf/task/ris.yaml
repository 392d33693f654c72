_target_: evaluate.tasks.ris.Ris
pick: crops # how the student picks a region: crops, or marks if it can read numbers drawn on an image
regions: null # a COCO file with the regions to choose among (an oracle); by default DETR and SAM propose them
max_regions: 12 # the most regions that the student chooses among
proposer:
  detector: facebook/detr-resnet-50 # the model that finds boxes
  refiner: facebook/sam-vit-base # the model that turns boxes into masks
  threshold: 0.3 # the lowest confidence at which a box is kept
  device: auto # where those two models run: auto, cpu or cuda
segmenter: {} # a segmenter of your own: task.segmenter._target_=module.Class
masks_on: upright # upright, or stored if your masks were drawn before the photos' EXIF rotation was applied
