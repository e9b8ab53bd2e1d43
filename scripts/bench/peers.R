# R's side of sessions.py.
setwd(commandArgs(trailingOnly = TRUE)[1])
read_doubles <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read_doubles("y")
X <- matrix(read_doubles("X"), length(y))
setting <- read_doubles("setting")

path <- function(family) function(tol) {
  glmnet::glmnet(X, y, family, lambda = setting, standardize = FALSE, control = list(thresh = tol, maxit = 1e6))
}
peers <- list(
  glmnet_gaussian = path("gaussian"),
  glmnet_binomial = path("binomial"),
  quantreg_pfn = function(tol) quantreg::rq.fit.pfn(X, y, setting, eps = tol),
  quantreg_pfnb = function(tol) quantreg::rq.fit.pfnb(X, y, setting, eps = tol)
)

requests <- file("stdin", "r")
while (length(request <- scan(requests, "", nlines = 1, quiet = TRUE))) {
  loadNamespace(sub("_.*", "", request[1]))
  set.seed(1)
  began <- Sys.time()
  fit <- suppressWarnings(peers[[request[1]]](as.numeric(request[2])))
  seconds <- as.numeric(Sys.time() - began, units = "secs")
  writeBin(as.numeric(as.matrix(coef(fit))), "answer")
  cat(seconds, "\n")
  flush(stdout())
}
