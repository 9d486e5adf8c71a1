# Parts of public photos that show no person and no vehicle: left, top, right and bottom, as shares of the sides.
# Model-labelled. All the photos are CC0. Each heading is the folder that holds them, at any depth.
odm_data_caliterra:  # gravel, stones, pipes and scrub in Texas, by Dennis Baldwin
  IMG_9356.jpg: [0, 0, 1, 1]
  IMG_9362.jpg: [0.38, 0, 1, 1]
  IMG_9368.jpg: [0, 0, 1, 0.75]
  IMG_9374.jpg: [0, 0, 1, 1]
  IMG_9380.jpg: [0, 0, 0.55, 1]
  IMG_9386.jpg: [0, 0, 1, 1]
  IMG_9392.jpg: [0, 0, 1, 1]
  IMG_9398.jpg: [0, 0, 1, 1]
  IMG_9416.jpg: [0, 0, 1, 1]
  IMG_9430.jpg: [0, 0, 1, 1]
odm_data_garfield_msp:  # autumn woods and lawns
  IMG_161122_163239_0001_RGB.JPG: [0.7, 0, 1, 1]
  IMG_161122_163346_0013_RGB.JPG: [0, 0, 0.78, 1]
  IMG_161122_164537_0123_RGB.JPG: [0, 0.42, 1, 1]
  IMG_161122_165047_0167_RGB.JPG: [0, 0.5, 1, 1]
  IMG_161122_165235_0181_RGB.JPG: [0, 0, 0.89, 1]
odm_data_lewis:  # summer woods and meadows, in low sun
  img_4116.jpg: [0.55, 0, 0.95, 1]
  img_4154.jpg: [0, 0.45, 1, 1]
  img_4176.jpg: [0, 0.25, 0.85, 1]
  img_4224.jpg: [0, 0.05, 1, 1]
  img_4250.jpg: [0, 0, 1, 0.95]
  img_4306.jpg: [0, 0.1, 1, 0.42]
odm_data_seneca:  # fields, by the Ohio Department of Transportation
  IMG_0492.jpg: [0, 0, 1, 1]
  IMG_0537.jpg: [0, 0, 1, 1]
seadronessee:  # water, wakes and glitter from SeaDronesSee's val (Varga et al., WACV 2022)
  48.jpg: [0, 0, 0.75, 1]
  552.jpg: [0.25, 0, 1, 1]
  12046.jpg: [0, 0.38, 1, 1]
  13990.jpg: [0, 0, 0.55, 0.5]
