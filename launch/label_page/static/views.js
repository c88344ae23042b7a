// The views. `main` is what Enter does in one: confirm guesses, unless it says otherwise.

export const COLUMNS = 6;
export const SCREENFUL = 18;

export const VIEWS = {
  next: {
    title: "Label",
    about: "The model picks hard images, so it is wrong here more often than on the rest. Every fourth image is a random one.",
    empty: "Nothing is left to label.",
    isSingle: true,
  },
  grid: {
    title: "Grid",
    about: "Hard images, sorted by guess. Correct the wrong ones with the arrows and a class's key, then confirm the rest.",
    empty: "There are no suggestions now.",
  },
  check: {
    title: "Spot check",
    about: "Random images, with no guess to sway you. Their labels keep the estimates of when to stop fair.",
    empty: "Every image has been drawn.",
    isSingle: true,
  },
  review: {
    title: "To check",
    about: "The guesses that are most likely to be wrong. Correct those that are, then confirm the rest.",
    empty: "No guess needs a check to reach your aim.",
    needsFit: true,
  },
  suspects: {
    title: "Suspect labels",
    about: "Labels that the model disputes, given all the others. Keep each, or press the right class's key.",
    empty: "The model disputes no label.",
    needsFit: true,
    main: "keep",
  },
  unfamiliar: {
    title: "Unfamiliar",
    about: "Images unlike the labelled ones. Some may belong to no class, or to a new one. Give the others their class's key.",
    empty: "No image is unfamiliar.",
    needsFit: true,
    main: "noClass",
  },
  predicted: {
    title: "Predicted",
    about: "Unlabelled images that the model puts in this class, surest first.",
    empty: "The model puts no unlabelled image in this class.",
    isByClass: true,
  },
  labelled: {
    title: "Labelled",
    about: "The images that you gave this label. A class's key changes it.",
    empty: "There are none.",
    isByClass: true,
    main: "nothing",
  },
  unreadable: {
    title: "Unreadable",
    about: "These files are passed over.",
    empty: "Every file could be read.",
    isText: true,
    main: "nothing",
  },
};

/** One of the recent decisions, opened again. It has no tab and no address. */
export const MENDING = { about: "Press the right class's key to mend this decision.", main: "back" };
