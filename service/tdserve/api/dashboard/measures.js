// The errors by which a prediction is judged. Each is read from diagnostics or a point of the history, and may be null.

/** One return, or many equal ones, leave a baseline of mere rounding, which would stretch a log scale. */
export const baselineOf = ({ return_rmse, baseline_rmse }) => (baseline_rmse < 1e-6 * return_rmse ? 0 : baseline_rmse);

export const MEASURES = {
  share: {
    label: "Error / baseline",
    of: (figures) => (baselineOf(figures) > 0 ? figures.return_rmse / figures.baseline_rmse : null),
  },
  return_rmse: { label: "Return error", of: (figures) => figures.return_rmse },
  projected_error: { label: "Projected error", of: (figures) => figures.projected_error ?? null },
  td_rmse: { label: "TD error", of: (figures) => figures.td_rmse },
};

/** Once a prediction has diverged, its other errors are made of numbers that the server has had to cut short. */
export const applies = (measure, status) => measure === "td_rmse" || status !== "diverged";

export const isDefault = ({ algorithm }) => ["blended-lstd", "buffered-lstd"].includes(algorithm);

export const isOffPolicy = ({ rho_mean, rho_max }) => [rho_mean, rho_max].some((rho) => (rho ?? 1) !== 1);

/** Why a prediction has no return error, in a word or two. */
export function whyUnscored(status, diagnostics) {
  if (status === "diverged") return "diverged";
  if (isOffPolicy(diagnostics)) return "off-policy";
  return diagnostics.return_rmse === null && diagnostics.breaks > 0 ? "breaks" : "not yet";
}
