"""The dashboard: `streamlit run app [-- --logdir DIR]`, or `gradwatch serve [DIR]`."""

import compare
import non_finite
import overview
import rules
import variables
from widgets.frame import Page, run_app

run_app(
    {
        "overview": Page("Overview", ":material/monitor_heart:", overview.draw),
        "variables": Page("Variables", ":material/grid_on:", variables.draw),
        "non-finite": Page("Non-finite", ":material/emergency_home:", non_finite.draw),
        "rules": Page("Rules", ":material/rule:", rules.draw),
        "compare": Page("Compare", ":material/compare_arrows:", compare.draw),
    }
)
