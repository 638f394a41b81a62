name: atlas-fusion-engine
display_name: fusion-engine
categories: [Segmentation, Annotation]
contributions:
  commands:
    - id: atlas-fusion-engine.pixels
      title: Paint and train a pixel classifier
      python_name: fusion_engine.viewer.pixels:PixelsWidget
    - id: atlas-fusion-engine.review
      title: Review and correct a run
      python_name: fusion_engine.viewer.review:ReviewWidget
  widgets:
    - command: atlas-fusion-engine.pixels
      display_name: Pixels
    - command: atlas-fusion-engine.review
      display_name: Review
