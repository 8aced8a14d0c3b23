"""A generated table with the columns and the quirks of IBM's telco churn table."""

import numpy as np

from tests.commands import write_csv

ADD_ONS = ("OnlineSecurity", "OnlineBackup", "DeviceProtection", "TechSupport", "StreamingTV", "StreamingMovies")
PAYMENT_METHODS = ("Electronic check", "Mailed check", "Bank transfer (automatic)", "Credit card (automatic)")


def write_telco_table(path, row_count):
    """Write the table, which has an identifier, a 0/1 column beside Yes/No columns, and blanks among numbers."""
    rng = np.random.default_rng(0)

    def draw_answers(probability):
        return np.where(rng.random(row_count) < probability, "Yes", "No")

    contracts = rng.choice(["Month-to-month", "One year", "Two year"], row_count, p=[0.55, 0.21, 0.24])
    is_monthly = contracts == "Month-to-month"
    tenures = np.minimum(rng.exponential(np.where(is_monthly, 18, 60)), 72).astype(int)
    phones = draw_answers(0.9)
    services = rng.choice(["Fiber optic", "DSL", "No"], row_count, p=[0.44, 0.34, 0.22])
    has_fiber = services == "Fiber optic"
    charges = np.round(20 + 35 * (services != "No") + 30 * has_fiber + rng.uniform(0, 20, row_count), 2)
    log_odds = -7 + 6 * is_monthly + 4 * has_fiber - 0.06 * tenures  # so strong that a small table passes the gates
    write_csv(
        path,
        customerID=[f"{index:04}-{rng.bytes(3).hex().upper()}" for index in rng.permutation(row_count)],
        gender=rng.choice(["Female", "Male"], row_count),
        SeniorCitizen=rng.binomial(1, 0.16, row_count),
        Partner=draw_answers(0.5),
        Dependents=draw_answers(0.3),
        tenure=tenures,
        PhoneService=phones,
        MultipleLines=np.where(phones == "No", "No phone service", draw_answers(0.5)),
        InternetService=services,
        **{name: np.where(services == "No", "No internet service", draw_answers(0.4)) for name in ADD_ONS},
        Contract=contracts,
        PaperlessBilling=draw_answers(0.6),
        PaymentMethod=rng.choice(PAYMENT_METHODS, row_count),
        MonthlyCharges=charges,
        TotalCharges=[f"{total:.2f}" if total else " " for total in charges * tenures],
        Churn=draw_answers(1 / (1 + np.exp(-log_odds))),
    )
