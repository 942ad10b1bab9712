# Rscript grf.R TRAIN.csv TEST.csv OUT.txt: grf's causal forest with 500 trees and its other defaults.
arguments <- commandArgs(trailingOnly = TRUE)
train <- read.csv(arguments[1])
test <- read.csv(arguments[2])
forest <- grf::causal_forest(as.matrix(train[names(test)]), train$outcome, train$treatment,
                             num.trees = 500, compute.oob.predictions = FALSE, seed = 1)
writeLines(format(predict(forest, as.matrix(test))$predictions, digits = 12), arguments[3])
